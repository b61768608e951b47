defaults: [eot, _self_]

_target_: my_parts.GreyPatch
name: grey_patch
