"""`retrieve_many`: its scheduling, the job for each occultation, and the output directory."""
