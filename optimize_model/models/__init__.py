"""What is particular to a family of models: handlers, options, signatures and sample inputs."""
