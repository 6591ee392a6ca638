"""Transport maps: nonlinear coordinates, fitted to tuning draws, that make a posterior Gaussian."""
