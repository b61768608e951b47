name: triangle
