"""Tables that lie in files, on this machine or in an object store."""
