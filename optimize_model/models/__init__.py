"""What is particular to a family of models: handlers and signatures."""
