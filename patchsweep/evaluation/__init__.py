"""Testing an attack against a defended model, over the test grid."""
