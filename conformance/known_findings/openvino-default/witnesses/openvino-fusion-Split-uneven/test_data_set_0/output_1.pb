BquantizelinearJ
¸»²¢\q‰A]