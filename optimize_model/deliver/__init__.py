"""Takes a call from its arguments to the files that it writes: a model, a folder, or a GenAI folder."""
