"""The per-image records, and the statistics that are computed from them."""
