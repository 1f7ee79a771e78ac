"""The mathematics behind `thinstream.sklearn`, which imports no scikit-learn."""
