"""The parts of adaptation that several transitions share."""
