"""The history store: an SQL database for what has gone quiet, and what moves it there."""
