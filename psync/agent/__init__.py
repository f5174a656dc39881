"""What runs beside the files, on either end. Python 3.8, standard library only, relative imports only."""
