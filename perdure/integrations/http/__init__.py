"""`record_http`: each request of an async httpx or httpx2 client as a step."""
