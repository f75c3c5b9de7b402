"""What the Imputer runs: several factor models, blended by their errors on hidden cells."""
