name: min_saliency
