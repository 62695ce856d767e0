"""What passes between a host and its worker, and how."""
