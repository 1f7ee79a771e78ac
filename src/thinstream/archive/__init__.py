"""The .thin container: named arrays and a manifest. It knows no model."""
