package rest

func (s *server) networkRoutes() {}
