"""What the vendor gets wrong or leaves out, put right around its calls."""
