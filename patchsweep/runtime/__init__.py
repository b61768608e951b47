"""What all work relies on: the store, files, devices and the training harness."""
