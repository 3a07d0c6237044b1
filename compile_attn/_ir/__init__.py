"""What an attention site means: the language in which `patterns` and `lowerings` meet."""
