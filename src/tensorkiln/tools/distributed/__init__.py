"""Work on many processes or machines, through Ray. Ray is imported only when it is started."""
