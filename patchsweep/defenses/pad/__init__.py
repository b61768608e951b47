"""PAD (Jing et al., 2024): blacken the segments that lie mostly in a region unlike its surroundings."""
