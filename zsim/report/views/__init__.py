"""What a picture shows, worked out once for images, the page and the trace."""
