ByJú
êj