from thinstream.cli import main

main()
