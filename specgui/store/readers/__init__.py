"""From a document's bytes to its text, a file for each kind. Only a worker imports their libraries."""
