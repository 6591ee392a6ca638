"""Ray geometry, cross-sections, the instrument response and the priors on the profiles."""
