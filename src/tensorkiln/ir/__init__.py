"""The nodes of every level below the Graph, and the algebra over them."""
