"""`tensorkiln verify`: a comparison with another engine, and the search for what differs."""
