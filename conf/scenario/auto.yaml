# single or, for a detector on annotated images, multi_object.
name: null
any_class: false
