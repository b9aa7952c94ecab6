"""The programs of a model after its first: the general one, and those for pinned inputs."""
