name: max_saliency
