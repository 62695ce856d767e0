"""Read native libraries as checked bytes, and open private copies of them."""
