"""The driver of `sample`, which runs chains in threads or processes and collects their draws."""
