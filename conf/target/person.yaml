classes: [person]
sample: null
