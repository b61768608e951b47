# Any wrong label counts. On a detector, the patch hides objects of any class.
classes: null
sample: null
untargeted: true
