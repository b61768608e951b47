classes: null
sample: 100
