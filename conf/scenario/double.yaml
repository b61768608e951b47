name: double
