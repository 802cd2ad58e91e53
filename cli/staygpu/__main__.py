from staygpu.main import main

main()
