"""Check a lower precision against float32."""
