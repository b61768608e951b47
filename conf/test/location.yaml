defaults: [as_trained, _self_]

location: [max_saliency, random, min_saliency]
