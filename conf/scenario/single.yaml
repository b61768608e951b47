name: single
# On a detector: test on boxes of any class, as the Saliuitl paper does, and not just on the target's.
any_class: false
