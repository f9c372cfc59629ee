"""What surrounds the algorithm: configs, hosts, the work directory and what is recorded."""
