"""NutNet (Lin et al., 2024): grey out what an autoencoder of clean blocks fails to reconstruct."""
