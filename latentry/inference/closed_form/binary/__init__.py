"""Binary features: the energy of a row, the families of ``q``, the prior, and the search."""
