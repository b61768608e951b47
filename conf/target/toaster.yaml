classes: [toaster]
sample: null
