"""Arguments, dtypes, layouts and geometries: what can be known of a call without its values or its device."""
