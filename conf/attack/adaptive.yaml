_target_: patchsweep.defenses.saliuitl.adaptive.AdaptiveAttack
name: adaptive
# The paper's γ: the weight of Saliuitl's score in the loss.
stealth: 0.5
shape: square
# Unset, these are those of attack=hiding on a detector, and of attack=eot on a classifier.
size: null
steps: null
max_steps: null
batch_size: null
learning_rate: null
tv_weight: null
nps_weight: null
# On a detector, the stealthy patch is the published attack's unless this is false.
published: null
