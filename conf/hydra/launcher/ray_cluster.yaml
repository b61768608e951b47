# A running Ray cluster: that of this node, or the one in RAY_ADDRESS. hydra/launcher=ray starts its own.
defaults: [ray]

ray:
  init: {address: auto}
