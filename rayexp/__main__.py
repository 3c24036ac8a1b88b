from rayexp.cli import main

main()
