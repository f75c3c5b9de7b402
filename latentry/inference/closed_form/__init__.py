"""E-steps, M-steps, ELBO terms and Gibbs draws, written apart from the Pyro pairs."""
