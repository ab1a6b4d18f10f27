"""Where scores go: a file, a table in a database, or an object in a bucket."""
