"""The stage that locates a posterior's mass before sampling."""
