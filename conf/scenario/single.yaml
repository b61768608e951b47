name: single
